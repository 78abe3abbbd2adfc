"""The Google Drive store. Only this package imports Google's libraries, and none of their exceptions leaves it.

`store` implements the store protocol with `catalog` (lookups), `writer` (uploads and copies) and `download`. They send
their requests through `client` and `transport`. `properties` defines what is stored on each file, and `lease` stands in
for the conditional write that Drive lacks.
"""
