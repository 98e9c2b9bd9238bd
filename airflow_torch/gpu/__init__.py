"""The GPUs of the host that this runs on: what there is, who holds it, and leases."""
