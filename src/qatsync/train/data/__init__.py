"""From image files to normalised batches on the device."""
