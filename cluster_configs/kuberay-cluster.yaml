# A standing cluster on KubeRay 1.5.1 or later, which the token needs.
# FILL_IMAGE is the image built from the Dockerfile.
apiVersion: ray.io/v1
kind: RayCluster
metadata: {name: synvis}
spec:
  rayVersion: 2.61.0
  authOptions: {mode: token}
  enableInTreeAutoscaling: true
  autoscalerOptions: {idleTimeoutSeconds: 300}
  headGroupSpec:
    serviceType: ClusterIP
    # The dashboard listens on the pod's address, which KubeRay's submitter needs.
    # Only the token opens it.
    rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
    template:
      spec:
        containers:
          - &container
            name: ray
            image: FILL_IMAGE
            envFrom: [{secretRef: {name: synvis-bucket, optional: true}}]
            securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
            resources:
              limits: {cpu: 4, memory: 14Gi}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 4
      rayStartParams: {disable-usage-stats: "true"}
      template:
        spec:
          automountServiceAccountToken: false
          tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
          containers:
            - <<: *container
              resources:
                limits: {cpu: 14, memory: 52Gi, nvidia.com/gpu: 1}
    - groupName: cpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {disable-usage-stats: "true"}
      template:
        spec:
          automountServiceAccountToken: false
          containers:
            - <<: *container
              resources:
                limits: {cpu: 14, memory: 52Gi}
