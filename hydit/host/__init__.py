"""Files, devices and packages of this machine. Nothing here knows the model."""
