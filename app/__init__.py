"""What people call: the command line, the API and the page."""
