"""Reports on the installation, the devices and a model."""
