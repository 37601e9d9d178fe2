# Any Debian-like image with Python 3.14, and its venv module.
ARG BASE=docker.io/library/python:3.14-slim

# What indexing and serving need: no torch.
FROM ${BASE} AS packages
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
# Every pip command below installs the locked versions.
ENV PIP_CONSTRAINT=/source/constraints.txt PIP_BUILD_CONSTRAINT=/source/constraints.txt
WORKDIR /source
COPY pyproject.toml constraints.txt docker/requirements.py ./
RUN python3 -m venv /opt/serupa \
 && python3 requirements.py > requirements.txt \
 && /opt/serupa/bin/pip install --requirement requirements.txt
COPY . .
RUN /opt/serupa/bin/pip install --no-deps .

# The same with CPU-only torch, which exports the pretrained encoders.
FROM packages AS exported
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
# Without torch's dependencies, since that index may lack their locked versions.
RUN /opt/serupa/bin/pip install --no-deps ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch \
 && /opt/serupa/bin/pip install . \
 && SERUPA_CACHE=/opt/encoders /opt/serupa/bin/python docker/export.py

FROM ${BASE} AS common
RUN useradd --uid 1000 --non-unique --create-home serupa && install -d -o serupa /data
ENV PATH=/opt/serupa/bin:$PATH SERUPA_CACHE=/opt/encoders SERUPA_COLLECTION=/data/collection
COPY --chmod=755 docker/entrypoint.sh docker/healthcheck.py /usr/local/bin/
WORKDIR /data
USER 1000

FROM common AS train
COPY --from=exported /opt/serupa /opt/serupa
COPY --from=exported /opt/encoders /opt/encoders
ENTRYPOINT ["serupa", "train"]

FROM common AS serve
COPY --from=packages /opt/serupa /opt/serupa
COPY --from=exported /opt/encoders /opt/encoders
EXPOSE 8000
# A large collection's migration, or the building of its index, comes before the first answer.
HEALTHCHECK --start-period=1h --timeout=10s CMD ["python", "/usr/local/bin/healthcheck.py"]
ENTRYPOINT ["entrypoint.sh"]
