import importlib.util

# Triton has Linux builds only.
collect_ignore_glob = [] if importlib.util.find_spec("triton") else ["test_*.py"]
