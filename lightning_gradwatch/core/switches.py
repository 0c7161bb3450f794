"""The words for on and off in an environment variable. Every Trainer imports this file, so it imports nothing."""

SWITCHES = {**dict.fromkeys(("1", "true", "on", "yes"), True), **dict.fromkeys(("0", "false", "off", "no"), False)}
