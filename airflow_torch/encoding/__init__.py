"""Only names that stored files hold. The code is in `prepare/encoding`."""
