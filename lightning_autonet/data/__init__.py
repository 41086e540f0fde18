"""Sources, augmentation and DataModules."""
