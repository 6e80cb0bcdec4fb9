collect_ignore = ["cases"]  # Scripts that train as soon as they are imported.
