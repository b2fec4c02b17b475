"""Turn a region into one target-neutral kernel description, or say why it is not one."""
