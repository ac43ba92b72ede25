"""What `ciffnet` and `tfrecords_tools` both need: errors, messages, safe files and signals. It is private."""
