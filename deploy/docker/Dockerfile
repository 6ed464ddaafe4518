# The coordinator. From the repository's root:
#   docker build -f deploy/docker/Dockerfile -t localhost/meshcoord:dev .

FROM python:3.13-slim AS build
COPY . /source
RUN python -m venv /opt/meshcoord && /opt/meshcoord/bin/pip install --no-cache-dir '/source[etcd]'

FROM python:3.13-slim
COPY --from=build /opt/meshcoord /opt/meshcoord
RUN useradd --uid 10001 --create-home meshcoord
ENV PATH=/opt/meshcoord/bin:$PATH
# A number, so that Kubernetes can tell that it isn't root.
USER 10001
EXPOSE 29400
ENTRYPOINT ["coordinator"]
CMD ["serve", "--listen", "0.0.0.0:29400"]
