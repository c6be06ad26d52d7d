"""What `alert.action` does about a bad step, and the replay of a captured one."""
