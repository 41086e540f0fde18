"""Using a trained model: labelling image files, and exporting."""
