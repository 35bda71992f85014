"""The cloud accounts through which agents reach a model."""

from spwn_env.features.agents.description import Cloud

BEDROCK = Cloud(
    "Bedrock",
    switches=("CLAUDE_CODE_USE_BEDROCK",),
    variables=(
        *("AWS_REGION", "AWS_DEFAULT_REGION", "AWS_PROFILE", "AWS_ACCESS_KEY_ID"),
        *("AWS_SESSION_TOKEN", "ANTHROPIC_BEDROCK_BASE_URL"),
        "ANTHROPIC_SMALL_FAST_MODEL_AWS_REGION",
    ),
    keys=("AWS_SECRET_ACCESS_KEY", "AWS_BEARER_TOKEN_BEDROCK", "CLAUDE_CODE_SKIP_BEDROCK_AUTH"),
    folder="~/.aws",
)
VERTEX = Cloud(
    "Vertex",
    switches=("CLAUDE_CODE_USE_VERTEX",),
    variables=(
        *("CLOUD_ML_REGION", "ANTHROPIC_VERTEX_PROJECT_ID", "ANTHROPIC_VERTEX_BASE_URL"),
        *("GOOGLE_CLOUD_PROJECT", "GCLOUD_PROJECT", "GOOGLE_APPLICATION_CREDENTIALS"),
    ),
    keys=("CLAUDE_CODE_SKIP_VERTEX_AUTH",),
    folder="~/.config/gcloud",
)
VERTEX_FOR_GEMINI = VERTEX._replace(
    switches=("GOOGLE_GENAI_USE_VERTEXAI",),
    variables=("GOOGLE_VERTEX_BASE_URL", "GOOGLE_APPLICATION_CREDENTIALS"),
    keys=("GOOGLE_API_KEY",),
)
FOUNDRY = Cloud(
    "Foundry",
    switches=("CLAUDE_CODE_USE_FOUNDRY",),
    variables=(
        *("ANTHROPIC_FOUNDRY_RESOURCE", "ANTHROPIC_FOUNDRY_BASE_URL"),
        *("AZURE_TENANT_ID", "AZURE_CLIENT_ID"),
    ),
    keys=(
        *("ANTHROPIC_FOUNDRY_API_KEY", "ANTHROPIC_FOUNDRY_AUTH_TOKEN", "AZURE_CLIENT_SECRET"),
        "CLAUDE_CODE_SKIP_FOUNDRY_AUTH",
    ),
    folder="~/.azure",
)
