# One server on one GPU. See docs/deploying.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: eightfold
spec:
  strategy: {type: Recreate}  # a second pod would wait for the GPU and the volume
  progressDeadlineSeconds: 2400
  selector:
    matchLabels: {app: eightfold}
  template:
    metadata:
      labels: {app: eightfold}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      terminationGracePeriodSeconds: 120  # more than preStop and --shutdown-timeout together
      securityContext: {runAsNonRoot: true, fsGroup: 1000}
      containers:
        - name: eightfold
          image: registry.example.com/eightfold:0.1.0  # yours, built from the Dockerfile
          args: [Qwen/Qwen3-8B-FP8, --public-metrics, --shutdown-timeout, "100"]
          env:
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: eightfold, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            limits: {nvidia.com/gpu: 1}
          # The port opens before the model loads, so a TCP probe would pass too early.
          startupProbe:  # 30 minutes, for the download, the trials and the load
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:  # SIGTERM closes the port, so the Service must drop the pod first
              exec: {command: [sleep, "10"]}
          volumeMounts:
            - {name: home, mountPath: /home/eightfold}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: home
          persistentVolumeClaim: {claimName: eightfold}
        - name: shared-memory  # NCCL needs more than the default with several GPUs
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: eightfold
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 50Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: eightfold
spec:
  selector: {app: eightfold}
  ports:
    - {name: http, port: 8000, targetPort: http}
