"""What the notebooks need: data, models, widgets and exercise checks."""
