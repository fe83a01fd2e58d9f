"""The vendors without a GPU: Transformer Engine's real Python over CPU substitutes for kernels.

Installing any of it changes the process for good, so only the processes of `tests.vendors.hosts`
do.
"""
