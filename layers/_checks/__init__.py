"""The two checks that a layout trains the same model as one process: the audit, and `verify`."""
