"""What setup.py and pip need to build the package. None of it is installed.

Its job is to supply nvcc on a machine that has a GPU but no CUDA toolkit. Start with ``backend``,
which pip calls. ``nvcc`` decides whether NVIDIA's Python packages would serve, from what ``driver``
reports, and ``download`` fetches them.
"""
