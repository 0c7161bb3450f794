"""The private APIs of torch and Lightning that this package relies on."""
