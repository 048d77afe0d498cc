# serve deploy examples/ray_serve.yaml
# For KubeRay, put this under a RayService's `serveConfigV2`.
# Every node needs mindsd-kit[serve], and MINDSD_API_KEY in its environment.
proxy_location: HeadOnly
applications:
  - name: mindsd
    import_path: mindsd_kit.serve.deployments:build
    args:
      model: Wan-AI/Wan2.1-T2V-14B-Diffusers
      device: cuda
      config: balanced
      ulysses: 2
      replicas: 2
      cpus: 8  # for each rank
      output: /data/mindsd-videos  # on a volume that every node has
      limits:
        queue: 32
