"""From a YAML file or a dict to a checked, complete `Config`."""
