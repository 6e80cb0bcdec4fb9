"""Forward on one device, backward and the update on another."""
