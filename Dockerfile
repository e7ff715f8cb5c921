# The builder needs Go and the system's CA certificates.
ARG BUILDER=golang:1.26

FROM ${BUILDER} AS build
WORKDIR /state
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
ARG VERSION
RUN CGO_ENABLED=0 go build -trimpath -ldflags "-s -w -X main.version=${VERSION}" -o /batchfit ./cmd/batchfit

FROM scratch
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /batchfit /batchfit
COPY --from=build --chown=65532:65532 /state /state
# The journal goes into a folder there, unless --state says otherwise.
ENV STATE_DIRECTORY=/state
VOLUME /state
USER 65532:65532
HEALTHCHECK --interval=15s --timeout=5s CMD ["/batchfit", "health"]
ENTRYPOINT ["/batchfit"]
CMD ["serve"]
