"""The pytest plugins of this project."""
