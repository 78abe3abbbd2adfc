"""Archives at a destination: their versions, the transaction that changes them, and garbage collection.

An archive is one mutable zip, the *head*, which has the manifest. In the whole layout, the head holds every file. In
the parts layout, most files are in *parts*: immutable zips in a folder beside the head, which its part index lists.
"""
