"""Each lesson's pictures, widget and exercise checks."""
