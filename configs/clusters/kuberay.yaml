# kubectl create configmap chiscope-study --from-file=study.yaml
# kubectl create secret generic chiscope --from-env-file=credentials.env
# kubectl apply -f configs/clusters/kuberay.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: chiscope
spec:
  entrypoint: python -m chiscope run /study/study.yaml
  shutdownAfterJobFinishes: true
  backoffLimit: 3  # a new attempt resumes
  rayClusterSpec:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 60
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: head
              image: &image registry.example.com/chiscope:latest  # built from the Dockerfile
              envFrom: &credentials [{secretRef: {name: chiscope}}]
              resources: {limits: {cpu: "4", memory: 24Gi}}
              volumeMounts: [{name: study, mountPath: /study}]
          volumes: [{name: study, configMap: {name: chiscope-study}}]
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 16
        rayStartParams: {}
        template:
          spec:
            restartPolicy: Never
            tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
            containers:
              - name: worker
                image: *image
                envFrom: *credentials
                resources: {limits: {cpu: "12", memory: 96Gi, nvidia.com/gpu: "1"}}
      - groupName: cpu  # reads corpora and sums records
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            restartPolicy: Never
            containers:
              - name: worker
                image: *image
                envFrom: *credentials
                resources: {limits: {cpu: "16", memory: 64Gi}}
