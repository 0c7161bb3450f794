"""`diagnose` and its experiments, one to a file. They run the user's code again, so no normal fit imports them."""
