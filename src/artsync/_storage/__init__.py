"""The storage backends (Google Drive, S3 and a local directory) behind one protocol."""
