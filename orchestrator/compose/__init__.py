"""A network as Docker Compose services: the files, and the service that sets it up."""
