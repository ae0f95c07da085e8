"""Reads the files that list the workloads of a batch: tables, JSON, YAML and ONNX models.

    batch_file  `read_batch`, which chooses the reader for a file; start here
    listing     what reading gives: the workloads, and what was left out
    documents   JSON, JSON Lines and YAML
    tables      CSV and TSV: the delimiter, the header and the rows
    columns     what the headings and the cells of one row mean
    text        bytes to text, and text to JSON values
    yaml_text   YAML text to values, within limits

In all of them, `what` is the name of the file, or of the place in it, that a message should give.
"""
