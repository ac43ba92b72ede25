# `make docs` builds the manual as a site. docs/site_hooks.py adds the pages that are not in docs/.
site_name: ciffnet
strict: true
use_directory_urls: false
exclude_docs: "*.py"
hooks: [docs/site_hooks.py]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: readthedocs
  highlightjs: false
extra_css: [site.css]
markdown_extensions: [pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            separate_signature: true
            docstring_section_style: list
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
            heading_level: 3
            members: false
nav:
  - Home: index.md
  - Guides:
      - Reproducing the paper: reproducing.md
      - Kaggle: kaggle.md
      - A clinic's study: study.md
      - Extending the library: extending.md
  - Manual:
      - inputs.md
      - training.md
      - method.md
      - results.md
  - Reference:
      - Commands and formats: reference.md
      - Python API: api.md
      - changelog.md
  - Development:
      - architecture.md
      - contributing.md
