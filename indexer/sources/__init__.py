"""Read-only access to the sources of images: directories, S3 prefixes and URL manifests."""
