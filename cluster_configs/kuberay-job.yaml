# One job on a cluster that KubeRay makes for it and then removes. Replace each FILL_ value.
# The token needs KubeRay 1.5.1 or later.
apiVersion: ray.io/v1
kind: RayJob
metadata: {name: synvis-extract}
spec:
  entrypoint: synvis extract --input s3://FILL_BUCKET/images --output s3://FILL_BUCKET/features
  shutdownAfterJobFinishes: true
  backoffLimit: 2  # a retry resumes
  rayClusterSpec:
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
