"""`apply` and `export`: between a file of deployments and what runs."""
