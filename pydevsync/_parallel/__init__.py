"""DataParallel and its parts."""
