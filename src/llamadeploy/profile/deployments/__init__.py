"""llamadeploy.yaml: all of a machine's deployments, in one file."""
