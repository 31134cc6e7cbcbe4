"""What users type: flags, configuration files and host lists."""
