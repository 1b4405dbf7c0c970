"""What setup.py and pip need to build the package. None of it is installed."""
