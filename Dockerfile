# One image for the scheduler, the workers and the client, so that their versions agree.
FROM python:3.12-slim

# Boosters need OpenMP.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libgomp1 \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /app
COPY pyproject.toml README.md LICENSE ./
COPY dstack dstack
# Bokeh draws Dask's dashboard. Add the packages that your models need here.
RUN pip install --no-cache-dir ".[all]" "bokeh>=3.1" && rm -r dstack
COPY examples examples

RUN useradd --create-home --uid 1000 dstack && install -d -o dstack -g dstack /data
USER dstack

CMD ["dask", "--help"]
