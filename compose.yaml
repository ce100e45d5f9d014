# A center and four emulated nodes: `docker compose up`, then open the address that the center
# prints. docs/compose.md tells how to break a node, swap in a real one, or play another scene.

x-earmesh: &earmesh
  image: earmesh:local
  pull_policy: never
  restart: unless-stopped
  cpus: 1
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging: {driver: local}

x-check: &check {interval: 3s, timeout: 3s, start_period: 30s}

x-node: &node
  <<: *earmesh
  mem_limit: 256m
  volumes: ["data:/data:ro", "epoch:/run/scene"]
  depends_on: {center: {condition: service_healthy}}
  healthcheck:  # it holds a connection to port 7460, which is 1D24
    <<: *check
    test: [CMD, grep, -q, ":1D24 01", /proc/net/tcp]

services:
  center:
    <<: *earmesh
    build: {context: ., args: {BASE: "${BASE:-python:3.11-slim}"}}
    command: >-
      sim center --keys /data/keys --epoch /run/scene/epoch
      --nodes tcp://0.0.0.0:7460 --page 0.0.0.0:7462
    mem_limit: 512m
    volumes: ["data:/data", "epoch:/run/scene"]
    ports: ["127.0.0.1:7462:7462"]
    healthcheck:
      <<: *check
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:7462/healthz')"]
  node1:
    <<: *node
    command: sim nodes --keys /data/keys --epoch /run/scene/epoch --center tcp://center --node=node1
    labels: {earmesh.node: node1}
  node2:
    <<: *node
    command: sim nodes --keys /data/keys --epoch /run/scene/epoch --center tcp://center --node=node2
    labels: {earmesh.node: node2}
  node3:
    <<: *node
    command: sim nodes --keys /data/keys --epoch /run/scene/epoch --center tcp://center --node=node3
    labels: {earmesh.node: node3}
  node4:
    <<: *node
    command: sim nodes --keys /data/keys --epoch /run/scene/epoch --center tcp://center --node=node4
    labels: {earmesh.node: node4}

volumes:
  data: {}  # the keys, which the center makes on its first start
  epoch:  # when the scene began; emptied when the last container stops
    driver_opts: {type: tmpfs, device: tmpfs, o: "size=64k,uid=10001"}
