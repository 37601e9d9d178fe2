CREATE TABLE activity (
	noted INTEGER NOT NULL,
	stage TEXT NOT NULL,
	done INTEGER NOT NULL,
	total INTEGER NOT NULL,
	PRIMARY KEY (noted)
)
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL,
	PRIMARY KEY (version_num)
)
CREATE TABLE changes (
	revision INTEGER NOT NULL,
	token INTEGER NOT NULL,
	PRIMARY KEY (revision)
)
CREATE TABLE contents (
	id INTEGER NOT NULL,
	digest BLOB NOT NULL,
	width INTEGER NOT NULL,
	height INTEGER NOT NULL,
	reading INTEGER DEFAULT '0' NOT NULL,
	PRIMARY KEY (id),
	UNIQUE (digest)
)
CREATE TABLE edits (
	image_id INTEGER NOT NULL,
	edit JSON NOT NULL,
	label TEXT,
	metadata JSON NOT NULL,
	PRIMARY KEY (image_id)
)
CREATE TABLE feedback (
	id INTEGER NOT NULL,
	digest BLOB NOT NULL,
	added_at INTEGER NOT NULL,
	image_id INTEGER,
	"key" TEXT,
	label TEXT,
	PRIMARY KEY (id)
)
CREATE UNIQUE INDEX ix_feedback_digest ON feedback (digest)
CREATE INDEX ix_feedback_image_id ON feedback (image_id)
CREATE TABLE feedback_embeddings (
	feedback_id INTEGER NOT NULL,
	space_id INTEGER NOT NULL,
	vectors BLOB NOT NULL,
	local_descriptors BLOB NOT NULL,
	PRIMARY KEY (feedback_id, space_id)
)
CREATE TABLE feedback_photographs (
	feedback_id INTEGER NOT NULL,
	jpeg BLOB NOT NULL,
	PRIMARY KEY (feedback_id)
)
CREATE TABLE fields (
	id INTEGER NOT NULL,
	name TEXT NOT NULL,
	has_lists BOOLEAN NOT NULL,
	is_ambiguous BOOLEAN NOT NULL,
	field_type TEXT NOT NULL,
	comparison_type TEXT NOT NULL,
	decimal_mark TEXT NOT NULL,
	date_order TEXT NOT NULL,
	unit TEXT NOT NULL,
	is_declared BOOLEAN NOT NULL,
	parsed_count INTEGER NOT NULL,
	resolved_count INTEGER NOT NULL,
	ambiguous_count INTEGER NOT NULL,
	text_count INTEGER NOT NULL,
	PRIMARY KEY (id)
)
CREATE TABLE files (
	path BLOB NOT NULL,
	size INTEGER NOT NULL,
	times TEXT NOT NULL,
	digest BLOB,
	image_id INTEGER,
	problem TEXT,
	state TEXT NOT NULL,
	retry BOOLEAN NOT NULL,
	deleted_id INTEGER,
	retry_token TEXT,
	long_path BLOB,
	PRIMARY KEY (path)
)
CREATE INDEX ix_files_image_id ON files (image_id)
CREATE TABLE former_images (
	id INTEGER NOT NULL,
	cause TEXT NOT NULL,
	since INTEGER NOT NULL,
	path BLOB NOT NULL,
	size INTEGER NOT NULL,
	digest BLOB NOT NULL,
	label TEXT,
	metadata JSON,
	"key" TEXT,
	source TEXT,
	row_name TEXT,
	removed_source_location BLOB,
	last_size INTEGER,
	last_digest BLOB,
	PRIMARY KEY (id)
)
CREATE INDEX ix_former_images_digest ON former_images (digest)
CREATE TABLE graphs (
	space_id INTEGER NOT NULL,
	takes TEXT NOT NULL,
	part INTEGER NOT NULL,
	data BLOB NOT NULL,
	PRIMARY KEY (space_id, takes, part)
)
CREATE TABLE images (
	id INTEGER NOT NULL,
	content_id INTEGER NOT NULL,
	label TEXT,
	uploaded BOOLEAN NOT NULL,
	path TEXT NOT NULL,
	metadata JSON NOT NULL,
	"key" TEXT,
	source TEXT,
	added INTEGER DEFAULT '0' NOT NULL,
	revision INTEGER DEFAULT '0' NOT NULL,
	row_name TEXT,
	added_after_id INTEGER,
	PRIMARY KEY (id)
)
CREATE INDEX ix_images_content_id ON images (content_id)
CREATE UNIQUE INDEX ix_images_key ON images ("key")
CREATE INDEX ix_images_label ON images (label)
CREATE INDEX ix_images_revision ON images (revision)
CREATE TABLE local_descriptors (
	space_id INTEGER NOT NULL,
	content_id INTEGER NOT NULL,
	data BLOB NOT NULL,
	PRIMARY KEY (space_id, content_id)
)
CREATE TABLE sheet (
	id INTEGER NOT NULL,
	content JSON NOT NULL,
	PRIMARY KEY (id)
)
CREATE TABLE sources (
	root BLOB NOT NULL,
	name TEXT NOT NULL,
	kind TEXT NOT NULL,
	location BLOB NOT NULL,
	allow_private BOOLEAN NOT NULL,
	max_download_mb DOUBLE NOT NULL,
	doubted_up_to INTEGER,
	sheet_id INTEGER,
	layout TEXT DEFAULT '{}' NOT NULL,
	requester_pays BOOLEAN DEFAULT 0 NOT NULL,
	PRIMARY KEY (root)
)
CREATE TABLE spaces (
	id INTEGER NOT NULL,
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
	id INTEGER NOT NULL,
	revision INTEGER NOT NULL,
	last_image INTEGER NOT NULL,
	last_content INTEGER NOT NULL,
	dropped_contents INTEGER NOT NULL,
	last_edit INTEGER NOT NULL,
	space_id INTEGER,
	lineup INTEGER DEFAULT '0' NOT NULL,
	reading INTEGER DEFAULT '1' NOT NULL,
	bands TEXT DEFAULT '' NOT NULL,
	tagging INTEGER DEFAULT '0' NOT NULL,
	decimal_mark TEXT DEFAULT '' NOT NULL,
	date_order TEXT DEFAULT '' NOT NULL,
	last_feedback_id INTEGER DEFAULT '0' NOT NULL,
	tuning_version INTEGER DEFAULT '0' NOT NULL,
	PRIMARY KEY (id)
)
CREATE INDEX ix_tags_image_id ON tags (image_id)
CREATE TABLE tags (
	tag INTEGER NOT NULL,
	image_id INTEGER NOT NULL,
	PRIMARY KEY (tag, image_id)
)
 WITHOUT ROWID
CREATE INDEX ix_terms_utc_value ON terms (field, utc_value)
CREATE INDEX ix_terms_value ON terms (field, value)
CREATE TABLE terms (
	tag INTEGER NOT NULL,
	field INTEGER NOT NULL,
	text TEXT NOT NULL,
	is_numeric_string BOOLEAN NOT NULL,
	status TEXT NOT NULL,
	value DOUBLE,
	utc_value DOUBLE,
	PRIMARY KEY (tag)
)
CREATE TABLE thumbnails (
	content_id INTEGER NOT NULL,
	jpeg BLOB NOT NULL,
	PRIMARY KEY (content_id)
)
CREATE TABLE uploads (
	image_id INTEGER NOT NULL,
	part INTEGER NOT NULL,
	data BLOB NOT NULL,
	PRIMARY KEY (image_id, part)
)
CREATE TABLE vectors (
	space_id INTEGER NOT NULL,
	id INTEGER NOT NULL,
	x INTEGER NOT NULL,
	y INTEGER NOT NULL,
	w INTEGER NOT NULL,
	h INTEGER NOT NULL,
	data BLOB NOT NULL,
	PRIMARY KEY (space_id, id)
)
