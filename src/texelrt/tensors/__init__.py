"""Arrays that stay on a device, and the ops on them."""
