# NOT RUN ON A CLUSTER: this file is only checked against Kubernetes' schemas. See docs/replicas.md.
# Whole servers behind a Service. Build the image from the Dockerfile, and put its name below.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: steadylm
spec:
  selector:
    matchLabels: {app: steadylm}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {app: steadylm}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8002"
    spec:
      # 5 s of preStop, 120 s of drain, and up to 24 s for the gateway and Triton to exit.
      terminationGracePeriodSeconds: 155
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: steadylm
          image: steadylm:0.1.0
          args: [HuggingFaceTB/SmolLM2-135M-Instruct, --drain_timeout_s=120]
          env:
            - name: STEADYLM_API_KEY
              valueFrom:
                secretKeyRef: {name: steadylm, key: api-key}
          ports:
            - {name: openai, containerPort: 9000}
            - {name: metrics, containerPort: 8002}
          resources:
            # For GPUs, add a limit of nvidia.com/gpu: tp_size times dp_size.
            requests: {cpu: "4", memory: 8Gi}
            limits: {cpu: "4", memory: 8Gi}
          # Half an hour to fetch and load the model.
          startupProbe:
            httpGet: {path: /health, port: openai}
            periodSeconds: 5
            timeoutSeconds: 6
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: openai}
            periodSeconds: 5
            timeoutSeconds: 6
            failureThreshold: 2
          # Not /health: the server replaces a lost engine or Triton by itself, and exits if that does not help.
          livenessProbe:
            httpGet: {path: /version, port: openai}
            periodSeconds: 10
            timeoutSeconds: 6
            failureThreshold: 6
          lifecycle:
            # SIGTERM makes it refuse new requests, so the Service must have stopped sending them by then.
            preStop:
              exec: {command: [sleep, "5"]}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
            - {name: cache, mountPath: /var/cache/steadylm}
      volumes:
        # Triton passes tensors to Python through it, and the default is 64 MB.
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 1Gi}
        - name: cache
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: steadylm
spec:
  selector: {app: steadylm}
  ports:
    - {name: openai, port: 9000, targetPort: openai}
---
# Triton's HTTP and gRPC ports take no key, so only the other two are let through.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: steadylm
spec:
  podSelector:
    matchLabels: {app: steadylm}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: openai}, {port: metrics}]
---
# It needs an adapter that serves Prometheus's series as custom metrics.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: steadylm
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: steadylm}
  minReplicas: 1
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric:
          name: steadylm_sequences
          selector:
            matchLabels: {state: queued}
        target: {type: AverageValue, averageValue: "4"}
    # The metric that asks for more replicas wins. The queue alone would scale down servers that just keep up.
    - type: Pods
      pods:
        metric: {name: steadylm_requests_live}
        target: {type: AverageValue, averageValue: "32"}
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 600
      policies: [{type: Pods, value: 1, periodSeconds: 180}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: steadylm
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: steadylm}
