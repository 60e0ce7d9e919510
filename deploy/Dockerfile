# Not built or run on a real cluster. From the repository's root: docker build -f deploy/Dockerfile .
FROM python:3.11
COPY . /src
RUN pip install --no-cache-dir --constraint /src/constraints.txt '/src[pathways]' 'ray[default]'
