"""Which images belong together, so that no split parts them and no interval counts them twice.

Images are linked by their patient's id, their lesion's id, or their content. A *group* is a connected set of
them: folds and validation splits deal groups, and intervals resample them. `groups` finds those within one
set, and `overlap` the links between two sets. The other modules recognise copies of an image or of a row of
numbers.
"""
