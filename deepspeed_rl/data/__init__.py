"""From files, data sets and lists of rows to tasks."""
