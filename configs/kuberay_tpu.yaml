# A KubeRay RayJob that runs distilgpt2_tpu.yaml on one v4:2x2x2 slice of GKE. This is a Kubernetes
# manifest, not a launch file, and it has not been applied to a cluster.
#
# Replace YOUR_IMAGE and YOUR_BUCKET, then: kubectl apply -f configs/kuberay_tpu.yaml
# docs/guides/kubernetes.md says what the image and the cluster need.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: distilgpt2-tpu
spec:
  entrypoint: >-
    podslice run /app/configs/distilgpt2_tpu.yaml
    checkpoints.directory=gs://YOUR_BUCKET/distilgpt2-tpu
  # podslice replaces lost hosts itself. If the head is lost, KubeRay runs the same command on a
  # new cluster, and that resumes from the bucket.
  backoffLimit: 2
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    headGroupSpec:
      rayStartParams: {}
      template:
        spec:
          terminationGracePeriodSeconds: 150
          containers:
            - name: ray-head
              image: &image YOUR_IMAGE
              env:
                - name: RAY_JOB_STOP_WAIT_TIME_S  # time for a last save; the default is 3
                  value: "120"
                # Kubernetes signals `ray start`, which drains the node and by default kills it
                # after 30 s, whatever the pod's grace period is.
                - &drain {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "120"}
              resources:
                requests: {cpu: "4", memory: 16Gi}
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: slice
        replicas: 1  # slices
        minReplicas: 1
        maxReplicas: 1
        numOfHosts: 2  # as `podslice topology v4:2x2x2` counts them
        rayStartParams: {}
        template:
          spec:
            terminationGracePeriodSeconds: 150
            nodeSelector:
              cloud.google.com/gke-tpu-accelerator: tpu-v4-podslice
              cloud.google.com/gke-tpu-topology: 2x2x2
            containers:
              - name: ray-worker
                image: *image
                env: [*drain]
                resources:
                  requests: {cpu: "100", memory: 200Gi, google.com/tpu: "4"}
                  limits: {cpu: "100", memory: 200Gi, google.com/tpu: "4"}
