CREATE TABLE activity (
	noted BIGINT NOT NULL,
	stage TEXT NOT NULL,
	done BIGINT NOT NULL,
	total BIGINT NOT NULL,
	PRIMARY KEY (noted)
)
CREATE TABLE changes (
	revision BIGINT NOT NULL,
	token BIGINT NOT NULL,
	PRIMARY KEY (revision)
)
CREATE TABLE contents (
	id BIGINT NOT NULL,
	digest BYTEA NOT NULL,
	width INTEGER NOT NULL,
	height INTEGER NOT NULL,
	reading INTEGER DEFAULT '0' NOT NULL,
	PRIMARY KEY (id),
	UNIQUE (digest)
)
CREATE TABLE edits (
	image_id BIGINT NOT NULL,
	edit JSON NOT NULL,
	label TEXT,
	metadata JSON NOT NULL,
	PRIMARY KEY (image_id)
)
CREATE TABLE feedback (
	id BIGINT NOT NULL,
	digest BYTEA NOT NULL,
	added_at BIGINT NOT NULL,
	image_id BIGINT,
	key TEXT,
	label TEXT,
	PRIMARY KEY (id)
)
CREATE UNIQUE INDEX ix_feedback_digest ON feedback (digest)
CREATE INDEX ix_feedback_image_id ON feedback (image_id)
CREATE TABLE feedback_embeddings (
	feedback_id BIGINT NOT NULL,
	space_id BIGINT NOT NULL,
	vectors BYTEA NOT NULL,
	local_descriptors BYTEA NOT NULL,
	PRIMARY KEY (feedback_id, space_id)
)
CREATE TABLE feedback_photographs (
	feedback_id BIGINT NOT NULL,
	jpeg BYTEA NOT NULL,
	PRIMARY KEY (feedback_id)
)
CREATE TABLE fields (
	id BIGINT NOT NULL,
	name TEXT NOT NULL,
	has_lists BOOLEAN NOT NULL,
	is_ambiguous BOOLEAN NOT NULL,
	field_type TEXT NOT NULL,
	comparison_type TEXT NOT NULL,
	decimal_mark TEXT NOT NULL,
	date_order TEXT NOT NULL,
	unit TEXT NOT NULL,
	is_declared BOOLEAN NOT NULL,
	parsed_count BIGINT NOT NULL,
	resolved_count BIGINT NOT NULL,
	ambiguous_count BIGINT NOT NULL,
	text_count BIGINT NOT NULL,
	PRIMARY KEY (id)
)
CREATE TABLE files (
	path BYTEA NOT NULL,
	size BIGINT NOT NULL,
	times TEXT NOT NULL,
	digest BYTEA,
	image_id BIGINT,
	problem TEXT,
	state TEXT NOT NULL,
	retry BOOLEAN NOT NULL,
	deleted_id BIGINT,
	retry_token TEXT,
	long_path BYTEA,
	PRIMARY KEY (path)
)
CREATE INDEX ix_files_image_id ON files (image_id)
CREATE TABLE former_images (
	id BIGINT NOT NULL,
	cause TEXT NOT NULL,
	since BIGINT NOT NULL,
	path BYTEA NOT NULL,
	size BIGINT NOT NULL,
	digest BYTEA NOT NULL,
	label TEXT,
	metadata JSON,
	key TEXT,
	source TEXT,
	row_name TEXT,
	removed_source_location BYTEA,
	last_size BIGINT,
	last_digest BYTEA,
	PRIMARY KEY (id)
)
CREATE INDEX ix_former_images_digest ON former_images (digest)
CREATE TABLE graphs (
	space_id BIGINT NOT NULL,
	takes TEXT NOT NULL,
	part BIGINT NOT NULL,
	data BYTEA NOT NULL,
	PRIMARY KEY (space_id, takes, part)
)
CREATE TABLE images (
	id BIGINT NOT NULL,
	content_id BIGINT NOT NULL,
	label TEXT,
	uploaded BOOLEAN NOT NULL,
	path TEXT NOT NULL,
	metadata JSON NOT NULL,
	key TEXT,
	source TEXT,
	added BIGINT DEFAULT '0' NOT NULL,
	revision BIGINT DEFAULT '0' NOT NULL,
	row_name TEXT,
	added_after_id BIGINT,
	PRIMARY KEY (id)
)
CREATE INDEX ix_images_content_id ON images (content_id)
CREATE UNIQUE INDEX ix_images_key ON images (key)
CREATE INDEX ix_images_label ON images (label)
CREATE INDEX ix_images_revision ON images (revision)
CREATE TABLE local_descriptors (
	space_id BIGINT NOT NULL,
	content_id BIGINT NOT NULL,
	data BYTEA NOT NULL,
	PRIMARY KEY (space_id, content_id)
)
CREATE TABLE sheet (
	id BIGINT NOT NULL,
	content JSON NOT NULL,
	PRIMARY KEY (id)
)
CREATE TABLE sources (
	root BYTEA NOT NULL,
	name TEXT NOT NULL,
	kind TEXT NOT NULL,
	location BYTEA NOT NULL,
	allow_private BOOLEAN NOT NULL,
	max_download_mb DOUBLE PRECISION NOT NULL,
	doubted_up_to BIGINT,
	sheet_id BIGINT,
	layout TEXT DEFAULT '{}' NOT NULL,
	requester_pays BOOLEAN DEFAULT false NOT NULL,
	PRIMARY KEY (root)
)
CREATE TABLE spaces (
	id BIGINT NOT NULL,
	regions BOOLEAN NOT NULL,
	fingerprint TEXT NOT NULL,
	card TEXT NOT NULL,
	name TEXT DEFAULT '' NOT NULL,
	metric TEXT DEFAULT 'cosine' NOT NULL,
	stage TEXT DEFAULT 'filling' NOT NULL,
	slot INTEGER DEFAULT '0' NOT NULL,
	ranking TEXT DEFAULT 'plain' NOT NULL,
	PRIMARY KEY (id)
)
CREATE TABLE state (
	id BIGINT NOT NULL,
	revision BIGINT NOT NULL,
	last_image BIGINT NOT NULL,
	last_content BIGINT NOT NULL,
	dropped_contents BIGINT NOT NULL,
	last_edit BIGINT NOT NULL,
	space_id BIGINT,
	lineup BIGINT DEFAULT '0' NOT NULL,
	reading INTEGER DEFAULT '1' NOT NULL,
	bands TEXT DEFAULT '' NOT NULL,
	tagging INTEGER DEFAULT '0' NOT NULL,
	decimal_mark TEXT DEFAULT '' NOT NULL,
	date_order TEXT DEFAULT '' NOT NULL,
	last_feedback_id BIGINT DEFAULT '0' NOT NULL,
	tuning_version BIGINT DEFAULT '0' NOT NULL,
	PRIMARY KEY (id)
)
CREATE TABLE tags (
	tag BIGINT NOT NULL,
	image_id BIGINT NOT NULL,
	PRIMARY KEY (tag, image_id)
)
CREATE INDEX ix_tags_image_id ON tags (image_id)
CREATE TABLE terms (
	tag BIGINT NOT NULL,
	field BIGINT NOT NULL,
	text TEXT NOT NULL,
	is_numeric_string BOOLEAN NOT NULL,
	status TEXT NOT NULL,
	value DOUBLE PRECISION,
	utc_value DOUBLE PRECISION,
	PRIMARY KEY (tag)
)
CREATE INDEX ix_terms_utc_value ON terms (field, utc_value)
CREATE INDEX ix_terms_value ON terms (field, value)
CREATE TABLE thumbnails (
	content_id BIGINT NOT NULL,
	jpeg BYTEA NOT NULL,
	PRIMARY KEY (content_id)
)
CREATE TABLE uploads (
	image_id BIGINT NOT NULL,
	part BIGINT NOT NULL,
	data BYTEA NOT NULL,
	PRIMARY KEY (image_id, part)
)
CREATE TABLE vectors (
	space_id BIGINT NOT NULL,
	id BIGINT NOT NULL,
	x INTEGER NOT NULL,
	y INTEGER NOT NULL,
	w INTEGER NOT NULL,
	h INTEGER NOT NULL,
	data BYTEA NOT NULL,
	PRIMARY KEY (space_id, id)
)
