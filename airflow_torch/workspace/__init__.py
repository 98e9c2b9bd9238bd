"""Every path in a workspace, and which task uses which."""
