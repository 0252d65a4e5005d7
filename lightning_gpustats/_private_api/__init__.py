"""Every private name of torch, Lightning, the trackers and CPython that we use.

A new release of those may drop any of them. So each is looked up only when it is needed, inside a function
that says why there is no public way, and what the report loses without it.
"""
